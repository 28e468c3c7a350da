//! Reading `[refusal]`.

use http::HeaderValue;
use serde_json::Value as Json;

use super::node::{Node, suggest};
use super::tree::Value;
use super::vocabulary::REFUSAL;
use crate::answer::Refusal;

pub(super) fn refusal(node: &Node) -> Option<Refusal> {
    let table = node.table(REFUSAL)?;
    let content_type = table.get("content_type").and_then(|node| {
        let text = node.text()?.trim();
        (HeaderValue::from_str(text).ok().filter(|_| text.contains('/')))
            .or_else(|| node.fail("this is not a media type", "write one such as \"application/json\""))
    });
    Some(match json(table.get("body")?)? {
        Json::String(text) => Refusal::text(
            &text,
            content_type.unwrap_or(HeaderValue::from_static("text/plain; charset=utf-8")),
        ),
        body => Refusal::json(&body, content_type.unwrap_or(HeaderValue::from_static("application/json"))),
    })
}

fn json(node: &Node) -> Option<Json> {
    Some(match node.value {
        Value::Text(text) => {
            for name in Refusal::unknown_placeholders(text) {
                node.fail::<()>(
                    format!("`{{{name}}}` is not a placeholder"),
                    suggest(name, Refusal::placeholders()),
                );
            }
            text.as_str().into()
        }
        Value::Integer(number) => (*number).into(),
        Value::Float(number) => (*number).into(),
        Value::Boolean(flag) => (*flag).into(),
        Value::List(_) => node.items().iter().filter_map(json).collect(),
        Value::Table(_) => {
            node.members()?.iter().filter_map(|member| Some((member.name, json(member)?))).collect()
        }
        Value::Other => return node.fail("JSON has no such value", "put it in quotes"),
    })
}
