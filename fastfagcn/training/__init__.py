"""Training, run folders, prediction and explanation. Nothing is imported here, so that help is quick."""
