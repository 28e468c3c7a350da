//! A decision by forward auth and by the JSON API. Each should cost less than proxying the request.

use anyhow::Result;
use serde_json::json;

use crate::compare::compare;
use crate::report::{Comparison, Target};
use crate::rig::Rig;
use crate::servers::{self, POLICY};
use crate::wrk::Wrk;

pub(super) fn run(rig: &Rig) -> Result<Vec<Comparison>> {
    let upstream = servers::upstream(rig)?;
    let proxy =
        [servers::quotagate(rig, &upstream, POLICY, &["--trust-proxy", "1"])?.named("Quotagate's proxy")];
    let load = |path| Wrk { fields: &["X-Forwarded-For: 192.0.2.1"], ..Wrk::new(path, 200) };
    let target = Target::Within { must: 1.0, aim: 0.7 };

    let forward = servers::deciding(rig, &upstream, &[])?.counting("user-day", 1);
    let mut json = servers::deciding(rig, &upstream, &[])?;
    let call = json!({ "method": "GET", "path": "/", "address": "192.0.2.1", "credential": json.token });
    json.body = Some(call.to_string());
    Ok(vec![
        compare(rig, "Forward auth, memory", &load("/v1/auth/envoy/"), &forward, &proxy, target)?,
        compare(rig, "JSON decision, memory", &load("/v1/decide"), &json, &proxy, target)?,
    ])
}
