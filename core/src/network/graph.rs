//! Builds a validated graph from declared nodes: names are resolved, there is no cycle, and every width is known.

use core::ops::Range;

use super::{Layer, MAX_LAYER_INPUTS, MAX_NODES};
use crate::debug::impl_debug;
use crate::memory::{Buffer, Memory, bytes_for};
use crate::{Name, Result, ensure, error};

/// The declaration of an input, parameter or layer. Nodes refer to each other by name, and may be in any order.
pub struct Node<'a, L> {
    name: &'a str,
    role: Role,
    width: usize,
    device: usize,
    inputs: &'a [&'a str],
    parameters: &'a [&'a str],
    pub(super) layer: Option<L>,
}

impl_debug!([L] Node<'_, L> { name, role, width, device, inputs, parameters });

impl<'a, L> Node<'a, L> {
    /// Rows of `width` values that need no gradient, such as labels.
    pub const fn input(name: &'a str, width: usize) -> Self {
        Self::new_source(name, Role::Input, width)
    }

    /// Rows of `width` values whose gradient goes to the update callback, such as a table's rows.
    pub const fn embedding(name: &'a str, width: usize) -> Self {
        Self::new_source(name, Role::Embedding, width)
    }

    /// `len` weights, initially zero, which any number of layers may share.
    pub const fn parameter(name: &'a str, len: usize) -> Self {
        Self::new_source(name, Role::Parameter, len)
    }

    /// A `layer` that runs on `device`. `inputs` names inputs, embeddings and other layers, and `parameters` names
    /// parameters.
    pub const fn layer(
        name: &'a str,
        device: usize,
        inputs: &'a [&'a str],
        parameters: &'a [&'a str],
        layer: L,
    ) -> Self {
        Self { name, role: Role::Layer, width: 0, device, inputs, parameters, layer: Some(layer) }
    }

    const fn new_source(name: &'a str, role: Role, width: usize) -> Self {
        Self { name, role, width, device: 0, inputs: &[], parameters: &[], layer: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Input,
    Embedding,
    Parameter,
    Layer,
}

/// A node of the validated graph.
pub(super) struct Vertex {
    pub name: Name,
    pub role: Role,
    /// The number of values in a row, or in all of a parameter.
    pub width: usize,
    pub device: usize,
    /// The indexes of a layer's input edges, and of its parameter edges.
    pub inputs: Range<usize>,
    pub parameters: Range<usize>,
    first_reader: Option<usize>,
    /// During the topological sort, the number of its incoming edges whose source is not sorted yet.
    unsorted_edge_count: usize,
}

impl Vertex {
    /// The number of its values in a pass of `row_count` rows.
    pub(super) fn len(&self, row_count: usize) -> usize {
        if self.role == Role::Parameter { self.width } else { self.width.saturating_mul(row_count) }
    }

    /// Whether its gradient goes to the update callback.
    pub(super) fn is_updated(&self) -> bool {
        matches!(self.role, Role::Embedding | Role::Parameter)
    }

    pub(super) fn is_output(&self) -> bool {
        self.first_reader.is_none()
    }

    pub(super) fn incoming_edges(&self) -> Range<usize> {
        self.inputs.start..self.parameters.end
    }
}

/// One use of the vertex `from` by the layer `to`.
pub(super) struct Edge {
    pub from: usize,
    pub to: usize,
    pub has_gradient: bool,
    next_reader: Option<usize>,
}

pub(super) struct Graph<'m> {
    /// In declaration order, like the edges.
    pub vertices: Buffer<'m, Vertex>,
    pub edges: Buffer<'m, Edge>,
    /// The vertex indexes in topological order.
    pub sorted: Buffer<'m, usize>,
    by_name: Buffer<'m, usize>,
}

impl<'m> Graph<'m> {
    pub(super) const fn bytes_for(node_count: usize, edge_count: usize) -> usize {
        bytes_for::<Vertex>(node_count) + bytes_for::<Edge>(edge_count) + 2 * bytes_for::<usize>(node_count)
    }

    pub(super) fn new<L: Layer>(memory: &mut Memory<'m>, nodes: &[Node<'_, L>], device_count: usize) -> Result<Self> {
        ensure!(
            nodes.len() <= MAX_NODES,
            Full("too many nodes"),
            "node count {} exceeds limit {MAX_NODES}",
            nodes.len()
        );
        let mut graph = Self {
            vertices: memory.buffer(nodes.len())?,
            edges: memory.buffer(nodes.iter().map(|node| node.inputs.len() + node.parameters.len()).sum())?,
            sorted: memory.buffer(nodes.len())?,
            by_name: memory.buffer(nodes.len())?,
        };
        graph.add_vertices(nodes)?;
        for (index, node) in nodes.iter().enumerate().filter(|(_, node)| node.role == Role::Layer) {
            graph.connect_layer(index, node, device_count).map_err(|error| graph.add_layer_context(index, &error))?;
        }
        graph.link_readers()?;
        graph.sort_topologically()?;
        for position in 0..nodes.len() {
            let index = graph.sorted[position];
            if let Some(layer) = &nodes[index].layer {
                graph.vertices[index].width =
                    graph.compute_width(index, layer).map_err(|error| graph.add_layer_context(index, &error))?;
            }
        }
        Ok(graph)
    }

    pub(super) fn find_vertex(&self, name: &str) -> Result<usize> {
        let position = self.by_name.binary_search_by(|&index| (*self.vertices[index].name).cmp(name));
        position
            .map(|position| self.by_name[position])
            .map_err(|_| error!(Invalid("unknown node name"), "the network has no node {name:?}"))
    }

    /// The edges that read `vertex`, in declaration order, which is also the order in which their gradients are summed.
    pub(super) fn iter_readers(&self, vertex: usize) -> impl Iterator<Item = usize> {
        core::iter::successors(self.vertices[vertex].first_reader, |&edge| self.edges[edge].next_reader)
    }

    /// The [readers](Self::iter_readers) of `vertex` that have a gradient.
    pub(super) fn iter_gradient_edges(&self, vertex: usize) -> impl Iterator<Item = usize> {
        self.iter_readers(vertex).filter(|&edge| self.edges[edge].has_gradient)
    }

    /// The vertices that read `vertex`.
    pub(super) fn iter_successors(&self, vertex: usize) -> impl Iterator<Item = usize> {
        self.iter_readers(vertex).map(|edge| self.edges[edge].to)
    }

    /// The layers that `vertex` reads.
    pub(super) fn iter_predecessors(&self, vertex: usize) -> impl Iterator<Item = usize> {
        let sources = self.edges[self.vertices[vertex].inputs.clone()].iter().map(|edge| edge.from);
        sources.filter(|&from| self.vertices[from].role == Role::Layer)
    }

    pub(super) fn add_layer_context(&self, layer: usize, error: &crate::Error) -> crate::Error {
        error.context(format_args!("layer \"{}\"", self.vertices[layer].name))
    }

    fn add_vertices<L>(&mut self, nodes: &[Node<'_, L>]) -> Result<()> {
        for (index, &Node { name, role, width, device, .. }) in nodes.iter().enumerate() {
            ensure!(
                role == Role::Layer || width > 0,
                Invalid("a node's width or length is 0"),
                "the width or length of {name:?} must be positive, got 0"
            );
            let name = Name::new(name)?;
            let (inputs, parameters) = (0..0, 0..0);
            self.vertices.push(Vertex {
                name,
                role,
                width,
                device,
                inputs,
                parameters,
                first_reader: None,
                unsorted_edge_count: 0,
            })?;
            self.by_name.push(index)?;
        }
        self.by_name.sort_unstable_by_key(|&index| nodes[index].name);
        match self.by_name.windows(2).find(|pair| nodes[pair[0]].name == nodes[pair[1]].name) {
            Some(pair) => {
                Err(error!(Invalid("two nodes have the same name"), "two nodes are named {:?}", nodes[pair[0]].name))
            }
            None => Ok(()),
        }
    }

    fn connect_layer<L: Layer>(&mut self, layer: usize, node: &Node<'_, L>, device_count: usize) -> Result<()> {
        ensure!(
            node.device < device_count,
            Invalid("a layer's device is out of range"),
            "there is no device {}, only 0 to {}",
            node.device,
            device_count - 1
        );
        let mut add_edges = |names: &[&str], are_parameters: bool| -> Result<Range<usize>> {
            let edge_kind = if are_parameters { "parameters" } else { "inputs" };
            ensure!(
                names.len() <= MAX_LAYER_INPUTS,
                Full("a layer has too many inputs or parameters"),
                "it has {} {edge_kind}, and the limit is {MAX_LAYER_INPUTS}",
                names.len()
            );
            let start = self.edges.len();
            for (position, name) in names.iter().enumerate() {
                let from = self.find_vertex(name)?;
                let has_expected_role = (self.vertices[from].role == Role::Parameter) == are_parameters;
                ensure!(
                    has_expected_role,
                    Invalid("a layer's input or parameter has the wrong kind of node"),
                    "{name:?} cannot be one of its {edge_kind}"
                );
                let produces_gradient =
                    are_parameters || node.layer.as_ref().is_some_and(|layer| layer.gives_gradient(position));
                let has_gradient = produces_gradient && self.vertices[from].role != Role::Input;
                self.edges.push(Edge { from, to: layer, has_gradient, next_reader: None })?;
            }
            Ok(start..self.edges.len())
        };
        let (inputs, parameters) = (add_edges(node.inputs, false)?, add_edges(node.parameters, true)?);
        let vertex = &mut self.vertices[layer];
        (vertex.unsorted_edge_count, vertex.inputs, vertex.parameters) =
            (inputs.len() + parameters.len(), inputs, parameters);
        Ok(())
    }

    fn link_readers(&mut self) -> Result<()> {
        for (index, edge) in self.edges.iter_mut().enumerate().rev() {
            edge.next_reader = self.vertices[edge.from].first_reader.replace(index);
        }
        for (index, vertex @ Vertex { name, role, .. }) in self.vertices.iter().enumerate() {
            ensure!(
                *role == Role::Layer || !vertex.is_output(),
                Invalid("no layer reads a declared node"),
                "no layer reads \"{name}\""
            );
            let needs_gradient = *role != Role::Input && !vertex.is_output();
            ensure!(
                !needs_gradient || self.iter_gradient_edges(index).next().is_some(),
                Invalid("a node receives no gradient"),
                "no layer gives \"{name}\" a gradient"
            );
        }
        Ok(())
    }

    fn sort_topologically(&mut self) -> Result<()> {
        let vertex_count = self.vertices.len();
        (0..vertex_count)
            .filter(|&index| self.vertices[index].unsorted_edge_count == 0)
            .try_for_each(|index| self.sorted.push(index))?;
        for position in 0..vertex_count {
            let Some(&vertex) = self.sorted.get(position) else {
                return Err(self.add_layer_context(self.find_cycle_vertex(), &error!(Invalid, "it is part of a cycle")));
            };
            let mut reader = self.vertices[vertex].first_reader;
            while let Some(&Edge { to, next_reader, .. }) = reader.map(|edge| &self.edges[edge]) {
                self.vertices[to].unsorted_edge_count -= 1;
                if self.vertices[to].unsorted_edge_count == 0 {
                    self.sorted.push(to)?;
                }
                reader = next_reader;
            }
        }
        Ok(())
    }

    /// Returns a layer on a cycle. An unsorted layer may only depend on a cycle, but following its unsorted
    /// predecessors for as many steps as there are vertices ends on one.
    fn find_cycle_vertex(&self) -> usize {
        let is_unsorted = |&index: &usize| self.vertices[index].unsorted_edge_count > 0;
        let path = core::iter::successors((0..self.vertices.len()).find(is_unsorted), |&layer| {
            self.iter_predecessors(layer).find(is_unsorted)
        });
        path.take(self.vertices.len()).last().unwrap_or(0)
    }

    fn compute_width(&self, index: usize, layer: &impl Layer) -> Result<usize> {
        let collect_widths = |edges: &Range<usize>| -> heapless::Vec<usize, MAX_LAYER_INPUTS> {
            self.edges[edges.clone()].iter().map(|edge| self.vertices[edge.from].width).collect()
        };
        let vertex = &self.vertices[index];
        let width = layer.width(&collect_widths(&vertex.inputs), &collect_widths(&vertex.parameters))?;
        ensure!(width > 0, Invalid, "output width must be positive, got 0");
        Ok(width)
    }
}
