"""The run folder. Every file is written whole and then renamed, so a kill never tears one."""
