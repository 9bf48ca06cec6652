name: migrations
description: A directory of SQL migrations
markers: ["0001_*.sql"]
