name: no-personal-data
text: Personal data is never written to a log.
non_overridable: true
