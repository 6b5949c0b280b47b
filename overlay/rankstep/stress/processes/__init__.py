"""Starting, confining, inspecting and ending the processes under test."""
