"""The HTML page, figures and tables of a run or a study."""
