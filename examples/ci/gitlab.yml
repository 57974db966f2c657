# Add to .gitlab-ci.yml. A merge request first measures the commit that it branches from, and is
# then compared with that. This works on every tier, whereas fetching the default branch's report
# with a job token takes Premium or Ultimate.
memory:
  image: python:3.12
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  variables:
    GIT_DEPTH: 0
  script:
    - pip install -r requirements-test.txt # with pytest-memleak in it, and your package editable
    - |
      baseline=
      if [ -n "$CI_MERGE_REQUEST_DIFF_BASE_SHA" ]; then
        git checkout -q "$CI_MERGE_REQUEST_DIFF_BASE_SHA"
        pytest --memleak-json=memleak-main.json --memleak-set diagnose_seconds=0 || true
        git checkout -q "$CI_COMMIT_SHA"
        baseline=--memleak-baseline=memleak-main.json # if that run wrote none, the next one fails
      fi
      pytest --memleak-report --junitxml=junit.xml $baseline
  artifacts:
    when: always
    paths: [memleak-report]
    reports:
      junit: junit.xml
