"""What is measured. Each job runs in a process of its own, and takes and returns plain JSON."""
