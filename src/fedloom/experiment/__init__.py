"""The experiment file, the run that is assembled from it, and the folder that the run fills."""
