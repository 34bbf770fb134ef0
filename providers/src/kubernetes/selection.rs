//! Turns a job's constraints and arrangement into the rules by which Kubernetes chooses its nodes. An
//! attribute is a node's label.

use mpictl_common::constraint::{Constraint, Test};
use mpictl_common::spec::Spec;
use serde_json::{Value, json};

const HOST_LABEL: &str = "kubernetes.io/hostname";
const ARCH_LABEL: &str = "kubernetes.io/arch";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

/// Returns the expression that only nodes of this program's architecture match.
pub fn own_architecture() -> Value {
    json!({ "key": ARCH_LABEL, "operator": "In", "values": [go_architecture(std::env::consts::ARCH)] })
}

/// Returns an expression on a node's labels for each of the job's constraints, or why one has none.
pub fn expressions(spec: &Spec) -> Result<Vec<Value>, String> {
    spec.constraints().iter().map(expression).collect()
}

/// Returns those of [`expressions`] that test the architecture.
pub fn of_architecture(spec: &Spec) -> Result<Vec<Value>, String> {
    Ok(expressions(spec)?.into_iter().filter(|it| it["key"] == ARCH_LABEL).collect())
}

/// Makes a pod's specification demand these expressions, besides what it demands already.
pub fn require(pod_spec: &mut Value, expressions: &[Value]) {
    if expressions.is_empty() {
        return;
    }
    let terms = list_at(pod_spec, &["affinity", "nodeAffinity", REQUIRED, "nodeSelectorTerms"]);
    terms.resize(terms.len().max(1), json!({}));
    // A node must match any one term, and all that is in it.
    for term in terms {
        list_at(term, &["matchExpressions"]).extend_from_slice(expressions);
    }
}

/// Adds `--distinct-hosts`, `--pack` and `--spread` to the specification of a pod that has these labels.
pub fn arrange(pod_spec: &mut Value, spec: &Spec, labels: &Value) -> Result<(), String> {
    let layout = spec.layout();
    let by = |key: &str| json!({ "topologyKey": key, "labelSelector": { "matchLabels": labels } });
    if layout.distinct_hosts {
        list_at(pod_spec, &["affinity", "podAntiAffinity", REQUIRED]).push(by(HOST_LABEL));
    }
    if let Some(key) = &layout.pack {
        list_at(pod_spec, &["affinity", "podAffinity", REQUIRED]).push(by(label(key)?));
    }
    if let Some(key) = &layout.spread {
        let mut rule = by(label(key)?);
        rule["maxSkew"] = 1.into();
        rule["whenUnsatisfiable"] = "DoNotSchedule".into();
        rule["nodeTaintsPolicy"] = "Honor".into();
        list_at(pod_spec, &["topologySpreadConstraints"]).push(rule);
    }
    Ok(())
}

fn expression(constraint: &Constraint) -> Result<Value, String> {
    let key = label(constraint.key())?;
    let one_of = |operator, values: &[String]| {
        let spelled =
            values.iter().map(|it| if key == ARCH_LABEL { go_architecture(it) } else { it });
        json!({ "key": key, "operator": operator, "values": spelled.collect::<Vec<_>>() })
    };
    let beyond = |operator, bound: f64| one_of(operator, &[(bound as i64).to_string()]);
    // A bound is a label's value, which cannot be negative.
    let at_least = |least: f64| match least.ceil() - 1.0 {
        bound @ 0.0.. => beyond("Gt", bound),
        _ => beyond("Lt", f64::MAX),
    };
    Ok(match constraint.test() {
        Test::Present => json!({ "key": key, "operator": "Exists" }),
        Test::OneOf(values) => one_of("In", values),
        Test::NoneOf(values) => one_of("NotIn", values),
        Test::AtLeast(least) => at_least(*least),
        Test::AtMost(most) => beyond("Lt", (most.floor() + 1.0).max(0.0)),
        Test::Satisfies(values) => {
            let numbers: Option<Vec<f64>> = values.iter().map(|it| it.parse().ok()).collect();
            let least = numbers.into_iter().flatten().reduce(f64::min);
            least.map_or_else(|| one_of("In", values), at_least)
        }
        _ => {
            return Err(format!(
                "Kubernetes cannot test a label by a pattern, as {constraint} does; list the values with ="
            ));
        }
    })
}

fn label(attribute: &str) -> Result<&str, String> {
    match attribute {
        "host" | "hostname" => Ok(HOST_LABEL),
        "arch" => Ok(ARCH_LABEL),
        "node" | "cpu_model" => {
            Err(format!("Kubernetes does not report {attribute}; use host, arch or a node's label"))
        }
        label => Ok(label),
    }
}

fn go_architecture(name: &str) -> &str {
    match name {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        other => other,
    }
}

/// Returns the list at this path. Whatever is missing on the way is made.
fn list_at<'a>(value: &'a mut Value, path: &[&str]) -> &'a mut Vec<Value> {
    let place = path.iter().fold(value, |value, key| {
        if !value.is_object() {
            *value = json!({});
        }
        &mut value[key]
    });
    loop {
        match place {
            Value::Array(list) => return list,
            _ => *place = json!([]),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Judges an expression as the scheduler does.
    fn matches(expression: &Value, label: Option<&str>) -> bool {
        let values: Vec<_> = expression["values"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .collect();
        let numbers = label
            .and_then(|it| it.parse::<u64>().ok())
            .zip(values.first().and_then(|it| it.parse::<u64>().ok()));
        match expression["operator"].as_str().unwrap() {
            "Exists" => label.is_some(),
            "In" => label.is_some_and(|it| values.contains(&it)),
            "NotIn" => label.is_none_or(|it| !values.contains(&it)),
            "Gt" => numbers.is_some_and(|(have, bound)| have > bound),
            _ => numbers.is_some_and(|(have, bound)| have < bound),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn an_expression_takes_the_nodes_that_its_constraint_does(
            text in r"k|k(=|!=)[ab1-3](,[ab1-3])?|k(>=|<=)-?[0-3](\.5)?|k:[ab](,[ab])?|k:[0-3](,[0-3])?",
            label in proptest::option::of("[ab0-4]"),
        ) {
            let constraint: Constraint = text.parse().unwrap();
            prop_assert_eq!(matches(&expression(&constraint).unwrap(), label.as_deref()), constraint.holds(label.as_deref()));
        }
    }

    #[test]
    fn our_expressions_narrow_each_of_the_templates_terms() {
        let terms = json!([{ "matchExpressions": ["a"] }, { "matchFields": ["b"] }]);
        let mut spec =
            json!({ "affinity": { "nodeAffinity": { REQUIRED: { "nodeSelectorTerms": terms } } } });
        require(&mut spec, &["c".into()]);
        assert_eq!(
            spec["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"],
            json!([{ "matchExpressions": ["a", "c"] }, { "matchFields": ["b"], "matchExpressions": ["c"] }])
        );
    }
}
