name: builtin
convert: null
devices: [cuda, cpu, cpu_async]
