name: pyspy
