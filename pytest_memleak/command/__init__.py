"""Watch an unmodified command.

Inside each Python process of the job, `hook` finds the steps and a `Tracker` writes a journal.
Outside, `watching` starts the job and makes one result of the journals.
"""
