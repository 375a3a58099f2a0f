"""The twelve gates of the production checklist, each judged on evidence."""
