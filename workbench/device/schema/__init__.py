"""What is stored or passed on between the stages."""
