"""The operator: one worker for each fleet observes, plans in pure functions, and then acts."""
