name: few-tables
description: The schema has at most 50 tables; above that, split the service
mode: informational
weight: 0.5
wraps: list-tables
transform: "{passed: length(tables) <= `50`, data: tables}"
