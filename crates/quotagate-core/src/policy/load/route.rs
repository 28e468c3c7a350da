//! Reading a `[[route]]`.

use super::node::Node;
use super::scope::scope;
use super::vocabulary::ROUTE;
use crate::policy::Route;

pub(super) fn route(node: &Node) -> Option<Route> {
    let table = node.table(ROUTE)?;
    table.get("match").map(Node::some_items);
    Some(Route {
        scope: scope(&table),
        timeout: table.get("timeout").and_then(Node::duration),
        ..Route::default()
    })
}
