"""What runs in each pod.

`start.py` unpacks Muster. `supervisor.py` then meets the other pods (`meeting.py`), and runs the user's `muster`
command, whose coordinator is given `hooks.py`. When a pod is lost that command ends in all the others, and their
supervisors meet again with the pod that replaces it. `requests.py` answers the user's machine.
"""
