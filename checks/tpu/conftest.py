import os

import pytest

if os.environ.get("TPU_SKIP_MDS_QUERY") != "1":
    pytest.exit("These checks load libtpu: run them through .ci/check-tpu.", returncode=2)
