"""What every detector uses: ranks, groups and findings."""
