"""What can be found wrong before a rank starts, one file for each subject."""
