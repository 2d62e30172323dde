"""What to train and how: the settings, their files, and the job that a launch hands to the trainer."""
