"""What `rankwatch run` keeps beside a command: the supervisor, the watcher and their parts."""
