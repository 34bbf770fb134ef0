//! Reads the scheduler's page of the ResourceManager's web service.

use serde_json::Value;

/// Returns the `user-limit-factor` of the one queue with this name or path, unless it sets no limit.
pub fn user_limit_factor(page: &Value, queue: &str) -> Option<f64> {
    let mut factors = Vec::new();
    // Versions of Hadoop nest the queues under different keys.
    let mut unread = vec![page];
    while let Some(value) = unread.pop() {
        match value {
            Value::Array(items) => unread.extend(items),
            Value::Object(fields) => unread.extend(fields.values()),
            _ => continue,
        }
        if value["queueName"] == queue || value["queuePath"] == queue {
            factors.extend(value["userLimitFactor"].as_f64());
        }
    }
    match factors[..] {
        [factor] if factor > 0.0 => Some(factor),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_factor_is_found_by_name_or_path_unless_it_is_ambiguous_or_no_limit() {
        let leaf = |path: &str, factor: f64| json!({"queuePath": path, "queueName": path.rsplit('.').next(), "userLimitFactor": factor});
        let team = json!({"queueName": "team", "queues": {"queue": [leaf("root.team.a", 2.5)]}});
        let queues = json!([team, leaf("root.a", 1.0), leaf("root.b", 4.0), leaf("root.c", -1.0)]);
        let page = json!({"scheduler": {"schedulerInfo": {"queues": {"queue": queues}}}});
        let found = ["root.team.a", "b", "a", "c", "team", "x"]
            .map(|queue| user_limit_factor(&page, queue));
        assert_eq!(found, [Some(2.5), Some(4.0), None, None, None, None]);
    }
}
