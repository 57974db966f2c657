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

# The default branch's reports are kept in a cache, and their history is published on GitLab Pages.
# A cache can be evicted, so the reports are published too, to be put back from there.
pages:
  image: python:3.12
  needs: [memory]
  resource_group: memleak-history
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
      when: always
  cache:
    key: memleak-reports
    paths: [reports]
    when: always
  script:
    - pip install -r requirements-test.txt
    - mkdir -p reports && cp memleak-report/report.json "reports/$CI_COMMIT_SHA-$CI_JOB_ID.json"
    - pytest-memleak history reports --dir public
    - cp -r reports public/
  artifacts:
    paths: [public]
