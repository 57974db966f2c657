# Add to .gitlab-ci.yml. The default branch keeps its report as an artifact, and merge requests
# fetch it. Until there is one, only the budgets are enforced.
memory:
  image: python:3.12
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  script:
    - pip install -r requirements-test.txt # with pytest-memleak in it
    - |
      artifacts="$CI_API_V4_URL/projects/$CI_PROJECT_ID/jobs/artifacts/$CI_DEFAULT_BRANCH"
      if [ -n "$CI_MERGE_REQUEST_IID" ] && curl --fail --location --output memleak-main.json \
        "$artifacts/raw/memleak-report/report.json?job=memory&job_token=$CI_JOB_TOKEN"; then
        pytest --memleak-report --junitxml=junit.xml --memleak-baseline=memleak-main.json
      else
        echo "No baseline: only the budgets are enforced."
        pytest --memleak-report --junitxml=junit.xml
      fi
  artifacts:
    when: always
    paths: [memleak-report]
    reports:
      junit: junit.xml
