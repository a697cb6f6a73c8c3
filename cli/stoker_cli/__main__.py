from stoker_cli.main import app

app(prog_name="stoker")
