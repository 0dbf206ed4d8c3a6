//! A checked list of operations, and what it costs to hold.

use std::collections::HashSet;

use crate::{Cache, CacheId, Error, Op, Result, Value, shapes};

/// An operation and the width of its result.
#[derive(Clone, Debug)]
pub struct Node {
    /// What to compute.
    pub op: Op,
    /// The columns of the result.
    pub width: usize,
}

/// A model as data: operations in running order, the last of which gives the logits.
///
/// Its shapes agree, so a backend need not check them again.
#[derive(Clone, Debug)]
pub struct Plan {
    nodes: Vec<Node>,
    caches: Vec<Cache>,
    features: Option<Features>,
}

/// The rows of a step for which a program gives [features](crate::Program::features).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Features {
    /// One for each token.
    EveryToken,
    /// One for each row of logits.
    WantedRows,
}

/// Builds a [`Plan`].
#[derive(Debug, Default)]
pub struct PlanBuilder {
    nodes: Vec<Node>,
    caches: Vec<Cache>,
}

/// The memory that a plan needs, in bytes, known without reading a weight.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// All matrices as they are stored; a shared one counts once.
    pub weights: u64,
    /// The matrix bytes that decoding one token reads.
    pub weights_per_token: u64,
    recurrent: u64,
    caches: Vec<Cache>,
}

impl PlanBuilder {
    /// Declares a cache, which exactly one attention operation must append to.
    pub fn cache(&mut self, cache: Cache) -> CacheId {
        self.caches.push(cache);
        CacheId(self.caches.len() - 1)
    }

    /// Appends an operation, or says which of its shapes disagree.
    pub fn push(&mut self, op: Op) -> Result<Value> {
        let width = shapes::check(&op, &self.nodes, &self.caches)?;
        self.nodes.push(Node { op, width });
        Ok(Value(self.nodes.len() - 1))
    }

    /// The columns of a value that this builder made.
    pub fn width(&self, value: Value) -> usize {
        self.nodes[value.0].width
    }

    /// Ends the plan. The last operation pushed gives the logits.
    pub fn finish(self) -> Result<Plan> {
        if self.nodes.is_empty() {
            return Err(Error::Inconsistent("it has no operations".into()));
        }
        if let Some(unused) =
            (0..self.caches.len()).find(|&id| !shapes::is_filled(CacheId(id), &self.nodes))
        {
            return Err(Error::Inconsistent(format!("nothing appends to cache {unused}")));
        }
        let plan = Plan { nodes: self.nodes, caches: self.caches, features: None };
        if plan.input_width().is_some() && plan.tail_start() == 0 {
            return Err(Error::Inconsistent("it is fed rows, and keeps no state".into()));
        }
        Ok(plan)
    }
}

impl Plan {
    /// The operations, in running order.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The attention caches that each sequence has.
    pub fn caches(&self) -> &[Cache] {
        &self.caches
    }

    /// The value that holds the logits.
    pub fn output(&self) -> Value {
        Value(self.nodes.len() - 1)
    }

    /// The same model, giving also what its last projection reads: the result of a norm.
    pub fn with_features(&self, features: Features) -> Result<Self> {
        let mut nodes = self.nodes.clone();
        let count = nodes.len();
        match &mut nodes[..] {
            [.., Node { op: Op::Norm { .. }, .. }, Node { op: Op::Linear { input, .. }, .. }]
                if input.0 == count - 2 =>
            {
                input.0 += 1
            }
            _ => return Err(Error::Inconsistent("it does not end with a norm and a head".into())),
        }
        // Nothing reads the first of the two norms, so no backend fuses it or moves its rows.
        nodes.insert(count - 1, nodes[count - 2].clone());
        Ok(Self { nodes, caches: self.caches.clone(), features: Some(features) })
    }

    /// The value that holds the features, if the plan gives any, and its rows.
    pub fn features(&self) -> Option<(Value, Features)> {
        self.features.map(|rows| (Value(self.nodes.len() - 3), rows))
    }

    /// The columns of the rows that the plan is fed, unless it is fed tokens.
    pub fn input_width(&self) -> Option<usize> {
        matches!(self.nodes[0].op, Op::Input { .. }).then_some(self.nodes[0].width)
    }

    /// The columns of a value.
    pub fn width(&self, value: Value) -> usize {
        self.nodes[value.0].width
    }

    /// The number of token ids that can be fed.
    pub fn vocabulary(&self) -> usize {
        let tables = self.nodes.iter().filter_map(|node| match &node.op {
            Op::Embed { table } => Some(table.rows()),
            _ => None,
        });
        tables.min().unwrap_or(0)
    }

    /// The index of the first node after the last one that changes state or gives every token's features.
    ///
    /// From there on, only the tokens whose logits are wanted need computing.
    pub fn tail_start(&self) -> usize {
        let last = match self.features() {
            Some((value, Features::EveryToken)) => Some(value.0),
            _ => self.nodes.iter().rposition(|node| node.op.writes_state()),
        };
        last.map_or(0, |last| last + 1)
    }

    /// Whether a state can be truncated to any length: no window and nothing recurrent.
    pub fn rewinds_freely(&self) -> bool {
        self.caches.iter().all(|cache| cache.window.is_none())
            && self.nodes.iter().all(|node| node.op.recurrent_len() == 0)
    }

    /// The memory that the plan needs.
    pub fn footprint(&self) -> Footprint {
        let mut seen = HashSet::new();
        let matrices = self.nodes.iter().flat_map(|node| node.op.matrices());
        let weights = matrices
            .filter(|matrix| seen.insert(matrix.identity()))
            .map(|matrix| matrix.bytes())
            .sum();
        let read_per_token = |node: &Node| {
            let all: u64 = node.op.matrices().iter().map(|matrix| matrix.bytes()).sum();
            match &node.op {
                Op::Embed { table } => all / table.rows() as u64,
                Op::Experts(op) => all * op.router.top_k as u64 / op.experts.len() as u64,
                _ => all,
            }
        };
        Footprint {
            weights,
            weights_per_token: self.nodes.iter().map(read_per_token).sum(),
            recurrent: self.nodes.iter().map(|node| 4 * node.op.recurrent_len() as u64).sum(),
            caches: self.caches.clone(),
        }
    }
}

impl Footprint {
    /// The state of one sequence of `tokens` tokens: 16-bit keys and values, 32-bit recurrences.
    pub fn state(&self, tokens: usize) -> u64 {
        let cached = self.caches.iter().map(|cache| {
            let kept = cache.window.map_or(tokens, |window| window.min(tokens));
            (kept as u64).saturating_mul((4 * cache.heads * cache.head_dim) as u64)
        });
        cached.fold(self.recurrent, u64::saturating_add)
    }
}
