//! The user's pod template, and how it is joined with what mpictl needs in a pod.

use std::path::Path;

use mpictl_common::text_file::{self, FileError};
use mpictl_common::units::Size;
use serde_json::{Value, json};

/// The largest template. A real one has a few KiB.
const MAX_SIZE: Size = Size(256 << 10);
/// The fields of the pod and of its first container that the coordinator's pod needs too, in order to be
/// admitted, scheduled and pulled. Volumes and resources are for the ranks.
const SHARED_POD_FIELDS: [&str; 5] =
    ["imagePullSecrets", "nodeSelector", "priorityClassName", "securityContext", "tolerations"];
const SHARED_CONTAINER_FIELDS: [&str; 2] = ["imagePullPolicy", "securityContext"];
/// The start of the names of labels and annotations that put a pod in a queue or a gang. The
/// coordinator must not wait for the workers that it has yet to make.
const QUEUE_PREFIXES: [&str; 4] =
    ["kueue.x-k8s.io/", "scheduling.k8s.io/", "scheduling.x-k8s.io/", "scheduling.volcano.sh/"];

/// A pod's `metadata` and `spec`. Both are mappings, and the first of `spec.containers` is the ranks'.
#[derive(Debug, Clone, PartialEq)]
pub struct Template(Value);

impl Default for Template {
    fn default() -> Self {
        Self(json!({ "metadata": {}, "spec": { "containers": [{}] } }))
    }
}

impl Template {
    /// Reads a Pod or a PodTemplate, in YAML or JSON.
    pub fn read(path: &Path) -> Result<Self, FileError> {
        let text = text_file::read(path)?;
        if text.len() as u64 > MAX_SIZE.0 {
            return Err(FileError::new(path, format!("is larger than the limit of {MAX_SIZE}")));
        }
        // kubectl reads a mode such as 0440 as octal.
        let options = serde_saphyr::options! { legacy_octal_numbers: true, with_snippet: false };
        let whole =
            serde_saphyr::from_str_with_options(&text, options).map_err(|error| {
                match error.location() {
                    Some(place) => FileError::at(path, place.line() as usize, error),
                    None => FileError::new(path, error),
                }
            })?;
        Self::check(whole).map_err(|cause| FileError::new(path, cause))
    }

    fn check(mut whole: Value) -> Result<Self, String> {
        let pod = match whole.get("kind").and_then(Value::as_str) {
            None | Some("Pod") => whole,
            Some("PodTemplate") => whole["template"].take(),
            Some(other) => return Err(format!("it describes a {other}, and must describe a Pod")),
        };
        let fields = pod.as_object().ok_or("it must have a pod's `metadata` or `spec`")?;
        let is_known = |key: &&String| {
            ["apiVersion", "kind", "metadata", "spec", "status"].contains(&key.as_str())
        };
        if let Some(key) = fields.keys().find(|key| !is_known(key)) {
            return Err(format!("a pod has no field {key:?}; most belong under `spec`"));
        }
        let mut template = json!({ "metadata": pod["metadata"], "spec": pod["spec"] });
        for (parent, key, empty) in [
            ("", "metadata", json!({})),
            ("", "spec", json!({})),
            ("/spec", "containers", json!([{}])),
        ] {
            let Some(parent) = template.pointer_mut(parent) else { continue };
            match &mut parent[key] {
                place if place.is_null() || *place == json!([]) => *place = empty,
                Value::Object(_) if empty.is_object() => {}
                Value::Array(items) if empty.is_array() && items.iter().all(Value::is_object) => {}
                _ => return Err(format!("its `{key}` is not as in a pod")),
            }
        }
        Ok(Self(template))
    }

    /// Returns the image of the ranks' container, if the template names one.
    pub fn image(&self) -> Option<String> {
        self.container()["image"].as_str().map(str::to_owned)
    }

    /// Returns the part of the template that applies to the coordinator's pod.
    pub fn for_coordinator(&self) -> Self {
        let part = |from: &Value, is_kept: &dyn Fn(&str) -> bool| -> Value {
            let fields = from.as_object().into_iter().flatten().filter(|(key, _)| is_kept(key));
            fields.map(|(key, value)| (key.clone(), value.clone())).collect()
        };
        let unqueued = |field| {
            part(&self.0["metadata"][field], &|key| {
                !QUEUE_PREFIXES.iter().any(|it| key.starts_with(it))
            })
        };
        let mut spec = part(&self.0["spec"], &|key| SHARED_POD_FIELDS.contains(&key));
        spec["containers"] =
            json!([part(self.container(), &|key| SHARED_CONTAINER_FIELDS.contains(&key))]);
        let metadata =
            json!({ "labels": unqueued("labels"), "annotations": unqueued("annotations") });
        Self(json!({ "metadata": metadata, "spec": spec }))
    }

    /// Makes a pod. The template wins over `defaults`, and `fixed` wins over both. In each of those two,
    /// the ranks' container is called `container`. A field that ends up `null` is left out.
    pub fn apply(&self, container: &str, mut defaults: Value, fixed: Value) -> Value {
        let mut template = self.0.clone();
        template["spec"]["containers"][0]["name"] = container.into();
        overlay(&mut defaults, template);
        overlay(&mut defaults, fixed);
        drop_nulls(&mut defaults);
        defaults
    }

    fn container(&self) -> &Value {
        &self.0["spec"]["containers"][0]
    }
}

/// Lays `top` over `base`. Mappings are joined by key, and lists of named things by name. Containers of
/// one name are joined, and anything else of one name is replaced.
fn overlay(base: &mut Value, top: Value) {
    let identity = |item: &Value| item.get("mountPath").or(item.get("name")).cloned();
    match (base, top) {
        (Value::Object(base), Value::Object(top)) => {
            for (key, value) in top {
                overlay(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (Value::Array(base), Value::Array(top)) if top.iter().all(|it| identity(it).is_some()) => {
            for item in top {
                match base.iter_mut().find(|it| identity(it) == identity(&item)) {
                    Some(container) if container.get("resources").is_some() => {
                        overlay(container, item)
                    }
                    Some(other) => *other = item,
                    None => base.push(item),
                }
            }
        }
        (base, top) => *base = top,
    }
}

fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Template, String> {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("pod.yaml");
        std::fs::write(&path, text).unwrap();
        Template::read(&path)
            .map_err(|error| error.to_string().replace(&*dir.path().to_string_lossy(), ""))
    }

    #[test]
    fn every_way_of_saving_a_template_reads_alike() {
        let clean = read("spec:\n  volumes: [{name: a, secret: {defaultMode: 288}}]\n").unwrap();
        for text in [
            "\u{feff}# mine\r\n---\r\nkind: Pod\r\n\r\nspec:\r\n  volumes:\r\n  - name: a\r\n    secret: {defaultMode: 0440}\r\n",
            "kind: PodTemplate\ntemplate:\n  spec:\n    containers: []\n    volumes: [{name: a, secret: {defaultMode: 288}}]",
            "{\n\t\"spec\": {\"volumes\": [{\"name\": \"a\", \"secret\": {\"defaultMode\": 288}}]}\n}",
        ] {
            assert_eq!(read(text).as_ref(), Ok(&clean), "{text}");
        }
    }

    #[test]
    fn a_mistake_names_the_file_and_the_cause() {
        for (text, complaint) in [
            ("spec:\n  a: 1\n  a: 2\n", "/pod.yaml:3: "),
            ("spec:\n\tvolumes: []\n", "/pod.yaml:2: "),
            ("kind: Job", "/pod.yaml: it describes a Job"),
            ("tolerations: []", "/pod.yaml: a pod has no field \"tolerations\""),
            ("spec: {containers: [main]}", "/pod.yaml: its `containers` is not"),
            ("spec: 3", "/pod.yaml: its `spec` is not"),
            ("- a", "/pod.yaml: it must have"),
        ] {
            let error = read(text).unwrap_err();
            assert!(error.starts_with(complaint), "{error}");
        }
    }

    #[test]
    fn the_template_wins_over_defaults_and_loses_to_what_is_fixed() {
        let template = read(
            "spec:\n  user: null\n  volumes: [{name: shm, hostPath: 1}, {name: data}]\n  containers:\n  \
             - {name: main, command: [theirs], resources: {cpu: 2}}\n  - {name: sidecar}",
        );
        let container = json!({ "name": "worker", "resources": { "cpu": 1, "memory": 1 } });
        let volumes = json!([{ "name": "shm", "emptyDir": {} }]);
        let defaults =
            json!({ "spec": { "user": 1, "volumes": volumes, "containers": [container] } });
        let fixed =
            json!({ "spec": { "containers": [{ "name": "worker", "command": ["ours"] }] } });
        let container = json!({ "name": "worker", "command": ["ours"], "resources": { "cpu": 2, "memory": 1 } });
        assert_eq!(
            template.unwrap().apply("worker", defaults, fixed)["spec"],
            json!({
                "volumes": [{ "name": "shm", "hostPath": 1 }, { "name": "data" }],
                "containers": [container, { "name": "sidecar" }],
            })
        );
    }

    #[test]
    fn the_coordinator_is_admitted_like_a_worker_but_joins_no_queue() {
        let template = read(
            "metadata: {labels: {team: a, kueue.x-k8s.io/queue-name: q}}\n\
             spec: {tolerations: [1], volumes: [2], containers: [{imagePullPolicy: Never, resources: 3}, {}]}",
        );
        assert_eq!(
            template.unwrap().for_coordinator().0,
            json!({
                "metadata": { "labels": { "team": "a" }, "annotations": {} },
                "spec": { "tolerations": [1], "containers": [{ "imagePullPolicy": "Never" }] },
            })
        );
    }
}
