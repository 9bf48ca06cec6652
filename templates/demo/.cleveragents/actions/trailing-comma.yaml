name: local/trailing-comma
description: Make the parser accept a trailing comma
execution_actor: local/comma-fixer
definition_of_done: A list may end with a comma, and the README says so.
