name: hash
