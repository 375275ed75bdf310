"""Slack: alerts by bot token or incoming webhook, routed by job, and the slash command."""
