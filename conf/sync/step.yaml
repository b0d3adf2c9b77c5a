name: step
