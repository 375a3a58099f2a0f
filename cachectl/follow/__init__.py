"""A transactional outbox: triggers record changes, and a follower applies them to Redis."""
