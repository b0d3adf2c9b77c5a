name: blocking
