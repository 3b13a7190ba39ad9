import pytest

from tests.deploy.cluster import Cluster
from tests.deploy.helm import Helm
from tests.deploy.local import Site
from tests.support.programs import program


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """One for all tests in the xdist group `kubernetes`, which keep to namespaces of their own."""
    program("openssl", "install OpenSSL")
    with Site(tmp_path_factory.mktemp("cluster")) as site:
        yield Cluster(site)


@pytest.fixture(scope="package")
def cluster_helm(cluster):
    return Helm(cluster.site.folder, cluster.kubeconfig)
