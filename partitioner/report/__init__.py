"""What people read: the summary, the HTML report and the doctor."""
