name: team
description: Tools and skills shared by the team
includes: [builtin/git]
tools: [list-tables]
agent_skill_folders: [changelog]
