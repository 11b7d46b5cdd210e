repo:
  namespace: xpshm
  api: v2.0
