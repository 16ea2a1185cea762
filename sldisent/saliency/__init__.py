"""What in a video a prediction rests on."""
