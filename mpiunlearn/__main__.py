from mpiunlearn.cli import main

main(prog_name="mpiunlearn")
