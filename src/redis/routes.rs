//! The routing table: the known nodes, which one has each group of keys, and which groups are in
//! an outage.

use std::sync::Arc;

use super::node::Node;
use super::outage::Outage;

pub(super) struct Routes {
    /// Those in the settings, then those that were discovered.
    nodes: Vec<Arc<Node>>,
    seed_count: usize,
    /// The node to try first for a group whose owner is unknown, modulo the node count.
    cursor: usize,
    /// One for each group. Outside a cluster the first serves them all.
    pub groups: Box<[Route]>,
    /// The latest failover that a Sentinel has reported.
    pub epoch: u64,
    /// The latest configuration error.
    pub rejection: Option<Outage>,
}

#[derive(Clone, Default)]
pub(super) struct Route {
    pub owner: Option<Arc<Node>>,
    pub outage: Option<Outage>,
}

impl Routes {
    pub fn new(seeds: Vec<Arc<Node>>, group_count: usize) -> Self {
        let groups = vec![Route::default(); group_count].into();
        Self { seed_count: seeds.len(), nodes: seeds, cursor: 0, groups, epoch: 0, rejection: None }
    }

    /// Each group that is down, and why.
    pub fn outages(&self) -> impl Iterator<Item = (usize, Outage)> {
        self.groups.iter().enumerate().filter_map(|(group, route)| Some((group, route.outage?)))
    }

    /// Every node, in the order in which to try them.
    pub fn candidates(&self) -> Vec<Arc<Node>> {
        let mut nodes = self.nodes.clone();
        nodes.rotate_left(self.cursor % self.nodes.len().max(1));
        nodes
    }

    /// Makes `node` the first candidate.
    pub fn prefer_node(&mut self, node: &Arc<Node>) {
        self.cursor = self.find_index(node).unwrap_or(self.cursor);
    }

    fn find_index(&self, node: &Arc<Node>) -> Option<usize> {
        self.nodes.iter().position(|known| Arc::ptr_eq(known, node))
    }

    /// Returns the known node at the address of `node`, which is added if there is none.
    pub fn get_or_insert(&mut self, node: Arc<Node>) -> Arc<Node> {
        if let Some(known) = self.nodes.iter().find(|known| known.info.addr() == node.info.addr()) {
            return Arc::clone(known);
        }
        // Each group has one owner, so older nodes than these have most likely left the cluster.
        if self.nodes.len() == self.seed_count + 2 * self.groups.len().max(12) {
            self.nodes.remove(self.seed_count);
        }
        self.nodes.push(Arc::clone(&node));
        node
    }

    /// Starts an outage for `failed_group`, and if `node` is silent or gone, for all of its groups.
    pub fn record_failure(
        &mut self,
        failed_group: usize,
        node: Option<&Arc<Node>>,
        outage: Outage,
    ) {
        let is_gone = matches!(outage, Outage::TimedOut | Outage::Disconnected);
        for (group, route) in self.groups.iter_mut().enumerate() {
            let is_on_node = route.owner.as_ref().zip(node).is_some_and(|(a, b)| Arc::ptr_eq(a, b));
            if group == failed_group || is_gone && is_on_node {
                *route = Route { owner: None, outage: Some(outage) };
            }
        }
        if outage.is_configuration_error() {
            self.rejection = Some(outage);
        }
        if let Some(node) = node {
            node.disconnect();
            if self.find_index(node).is_some_and(|index| index == self.cursor % self.nodes.len()) {
                self.cursor += 1;
            }
        }
    }
}
