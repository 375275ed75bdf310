"""Alerts to Slack: by bot token or incoming webhook, routed by job."""
