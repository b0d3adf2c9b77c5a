name: cpu_async
