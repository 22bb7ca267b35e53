"""All use of Ray. The user's process imports none of these modules."""
