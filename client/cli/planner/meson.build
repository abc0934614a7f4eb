cli_sources += files('commands.c', 'diff.c', 'explain.c', 'headline.c',
  'plan.c', 'plan_file.c', 'report_html.c',
  'report_json.c', 'report_pipeline.c', 'report_savings.c', 'report_text.c', 'strategies.c', 'verify.c', 'view.c')
cli_sources += files('trainers/report.c', 'trainers/search.c', 'trainers/spelling.c')
