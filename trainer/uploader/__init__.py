"""The uploader, a process beside each trainer, so that a slow bucket or tracker never delays a step."""
