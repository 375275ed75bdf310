"""The actions on Kubernetes."""
