"""A real Kubernetes control plane on loopback, and a kubelet's part played with local processes."""

import base64
import json
import re
import secrets

from tests.deploy.images import STAGE_OF_IMAGE, command_of, container_of
from tests.deploy.local import free_port, get
from tests.support.programs import program


class Cluster:
    """etcd, the API server, and the controllers that turn Jobs and StatefulSets into pods. It has no nodes."""

    def __init__(self, site):
        self.site, folder = site, site.folder
        self.kubeconfig = folder / "kubeconfig"
        etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        port, token, key = free_port(), secrets.token_hex(), folder / "accounts.key"
        (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
        site.run(["openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", key])
        site.run(["openssl", "ec", "-in", key, "-pubout", "-out", f"{key}.pub"])
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "tls/apiserver.crt"}
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        self.kubeconfig.write_text(json.dumps(config))

        store = site.start(
            [
                program("etcd", "install Debian's etcd-server package"),
                f"--data-dir={folder / 'etcd'}",
                *(f"--{kind}-client-urls={etcd}" for kind in ("listen", "advertise")),
                *(f"--{kind}-peer-urls={peers}" for kind in ("listen", "initial-advertise")),
                f"--initial-cluster=default={peers}",
            ]
        )
        store.wait_for(lambda: get(f"{etcd}/health"), "etcd")
        server = site.start(
            [
                program("kube-apiserver"),
                f"--etcd-servers={etcd}",
                *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
                "--endpoint-reconciler-type=none",  # any other refuses to advertise loopback
                f"--cert-dir={folder / 'tls'}",
                f"--token-auth-file={folder / 'tokens.csv'}",
                *(f"--service-account-key-file={key}.pub", f"--service-account-signing-key-file={key}"),
                f"--service-account-issuer=https://127.0.0.1:{port}",
                "--service-cluster-ip-range=10.0.0.0/24",
                "--disable-admission-plugins=ServiceAccount",
            ]
        )
        server.wait_for(lambda: "Serving securely" in server.output, "the API server to listen")
        server.wait_for(lambda: site.start(self.command("get", "--raw=/readyz")).finish() == 0, "readiness")
        flags = ["--controllers=job,statefulset", "--leader-elect=false", "--secure-port=0"]
        self._controllers = site.start(
            [program("kube-controller-manager"), f"--kubeconfig={self.kubeconfig}", *flags]
        )

    def command(self, *arguments):
        return [program("kubectl"), f"--kubeconfig={self.kubeconfig}", "--warnings-as-errors", *arguments]

    def kubectl(self, *arguments):
        return self.site.run(self.command(*arguments))

    def create_namespace(self, name):
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        metadata = {"name": name, "labels": labels}
        self.apply(name, json.dumps({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}))

    def define(self, group, *kinds):
        """Let the server store an operator's kinds, with whatever fields they have."""
        anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        versions = [{"name": "v1", "served": True, "storage": True, "schema": anything}]
        for kind in kinds:
            names = {"kind": kind, "plural": f"{kind.lower()}s"}
            definition = {
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinition",
                "metadata": {"name": f"{names['plural']}.{group}"},
                "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": versions},
            }
            self.apply("default", json.dumps(definition))

        def served():
            found = self.site.start(self.command("get", f"--raw=/apis/{group}/v1"))
            return found.finish() == 0 and all(f'"{kind}"' in found.output for kind in kinds)

        self._controllers.wait_for(served, group)

    def apply(self, namespace, manifests):
        file = self.site.folder / "applied.yaml"
        file.write_text(manifests)
        self.kubectl("apply", "--namespace", namespace, "--validate=strict", "--filename", file)

    def read(self, namespace, pods, *other_kinds):
        """A namespace's objects, once it has this many pods."""
        kinds = ",".join(("pods", "services", "configmaps", "secrets", "networkpolicies", *other_kinds))

        def objects():
            items = json.loads(self.kubectl("get", kinds, "--namespace", namespace, "-o", "json"))["items"]
            return len(Namespace(items).all("Pod")) == pods and Namespace(items)

        return self._controllers.wait_for(objects, f"{pods} pods")

    def deploy(self, namespace, folder, pods):
        """Apply a kustomization, and return what the cluster made of it."""
        self.create_namespace(namespace)
        self.apply(namespace, self.site.run([program("kustomize"), "build", folder]))
        return self.read(namespace, pods)


class Namespace:
    def __init__(self, items):
        self.items = items

    def all(self, kind):
        return [item for item in self.items if item["kind"] == kind]

    def get(self, kind, name):
        (item,) = (item for item in self.all(kind) if item["metadata"]["name"] == name)
        return item

    def pods(self, name):
        """Those of one workload, by index."""
        chosen = [pod for pod in self.all("Pod") if selects({"app.kubernetes.io/name": name}, pod)]
        return sorted(chosen, key=lambda pod: pod["metadata"]["name"])

    def dns(self):
        """The names that headless Services give to pods."""
        names = {}
        for service in self.all("Service"):
            assert service["spec"]["clusterIP"] == "None"
            name = service["metadata"]["name"]
            pods = [pod for pod in self.all("Pod") if selects(service["spec"]["selector"], pod)]
            if len(pods) == 1:
                names[name] = pods[0]["metadata"]["name"]
            for pod in pods:
                if pod["spec"].get("subdomain") == name:
                    names[f"{pod['spec']['hostname']}.{name}"] = pod["metadata"]["name"]
        return names

    def allows(self, source, pod, port):
        """Whether the policies let a pod of this namespace, or one of the namespace so named, connect."""

        def is_source(peer):
            ((kind, selector),) = peer.items()
            if isinstance(source, str):
                labels = {"kubernetes.io/metadata.name": source}
                return kind == "namespaceSelector" and selector["matchLabels"] == labels
            return kind == "podSelector" and selects(selector["matchLabels"], source)

        specs = [policy["spec"] for policy in self.all("NetworkPolicy")]
        specs = [spec for spec in specs if selects(spec["podSelector"]["matchLabels"], pod)]
        return not specs or any(
            any(map(is_source, rule["from"]))
            and port in [p["port"] for p in rule.get("ports", [{"port": port}])]
            for spec in specs
            for rule in spec["ingress"]
        )


def selects(labels, item):
    return labels.items() <= item["metadata"]["labels"].items()


def containers(pod):
    return [*pod["spec"].get("initContainers", []), *pod["spec"]["containers"]]


class LocalPod:
    def __init__(self, site, namespace, pod):
        self._site, self._pod, self.name = site, pod, pod["metadata"]["name"]
        self._specs = {spec["name"]: spec for spec in containers(pod)}
        self._volumes = {}
        for volume in pod["spec"]["volumes"]:
            folder = self._volumes[volume["name"]] = site.folder / self.name / volume["name"]
            folder.mkdir(parents=True)
            if "configMap" in volume:
                for name, text in namespace.get("ConfigMap", volume["configMap"]["name"])["data"].items():
                    (folder / name).write_text(text)
            elif "secret" in volume:
                for name, data in namespace.get("Secret", volume["secret"]["secretName"])["data"].items():
                    (folder / name).write_bytes(base64.b64decode(data))

    def container(self, name):
        spec = self._specs[name]
        mounts = {mount["mountPath"]: self._volumes[mount["name"]] for mount in spec.get("volumeMounts", [])}
        return container_of(self._stage(spec), self._site, self.name, mounts, self.environment(name))

    def command(self, name):
        spec, environment = self._specs[name], self.environment(name)
        words = spec.get("command") or command_of(self._stage(spec), spec.get("args"))
        return [re.sub(r"\$\((\w+)\)", lambda match: environment[match[1]], word) for word in words]

    def start(self, name):
        """Start a container, and wait until each of its probes has passed."""
        spec, process = self._specs[name], self.container(name).start(self.command(name))
        for kind in sorted(spec.keys() & {"startupProbe", "readinessProbe", "livenessProbe"}, reverse=True):
            probe = spec[kind]["httpGet"]
            url = f"http://{self.address(name, probe['port'])}{probe['path']}"
            process.wait_for(lambda url=url: get(url), f"the {kind}", 30)
        return process

    def address(self, name, port_name):
        (port,) = (port for port in self._specs[name]["ports"] if port["name"] == port_name)
        return self._site.reach(self.name, port["containerPort"])

    def _stage(self, spec):
        return STAGE_OF_IMAGE[spec["image"].partition(":")[0]]

    def environment(self, name):
        def value(entry):
            if "value" in entry:
                return entry["value"]
            path = entry["valueFrom"]["fieldRef"]["fieldPath"]
            field, key = re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", path).groups()
            return self._pod["metadata"][field][key]

        return {entry["name"]: value(entry) for entry in self._specs[name].get("env", [])}
