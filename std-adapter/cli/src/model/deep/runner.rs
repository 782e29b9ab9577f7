//! Runs the network of a deep model against its tables.

use embersync::network::{Network, Phase, Update};
use embersync::{Content, Init, Job, Result, Table, TableSpec, error};

use super::graph::{self, EMBEDDINGS, Parameter, SCORE, WIDE};
use super::pooling;
use crate::data::Rows;
use crate::model::interface::{Model, TableFactory, to_bags};
use crate::model::optimizer::OptimizerName;
use crate::model::settings::{ModelName, ModelSettings};

pub(in crate::model) struct DeepModel<'a> {
    job: &'a Job,
    network: Network,
    wide: Table,
    embeddings: Table,
    parameters: Vec<Parameter>,
    /// The number of fields in a row, and the dimension of an embedding.
    shape: (usize, usize),
    /// If ids are pooled into fields: the embedding of each id, which the backward pass overwrites with its gradient.
    id_buffer: Vec<f32>,
}

impl<'a> DeepModel<'a> {
    pub(in crate::model) fn new(
        factory: &TableFactory<'a>,
        model: &ModelSettings,
        device_count: usize,
    ) -> Result<Self> {
        let Some((deep, dim)) = model.deep.as_ref().zip(model.dim) else {
            return Err(error!(Invalid, "the settings of a deep model require `deep` and `dim`"));
        };
        let wide_optimizer = (OptimizerName::Ftrl.build_optimizer(1.0), deep.wide_lr);
        let wide = factory.declare_table(WIDE, TableSpec::hashed(1), Init::Constant(0.0), wide_optimizer)?;
        let init = Init::Normal { mean: 0.0, std: 0.01 };
        // The gradients from the dense layers are small. Those from the pairwise term are large enough to overfit rare
        // ids.
        let (damping, lr) = if model.name == ModelName::Deepfm { (1.0, model.lr / 3.0) } else { (0.3, model.lr) };
        let embedding_optimizer = (model.optimizer.build_optimizer(damping), lr);
        let embeddings = factory.declare_table(EMBEDDINGS, TableSpec::hashed(dim), init, embedding_optimizer)?;
        let (network, parameters) = graph::start_network(factory, (model, deep), dim, device_count)?;
        let shape = (deep.fields, dim);
        Ok(Self { job: factory.job, network, wide, embeddings, parameters, shape, id_buffer: Vec::new() })
    }

    /// Writes the labels of `rows`, their embeddings and all parameters to the sources of the network. `content`
    /// determines the embedding of an untrained id.
    fn fill_sources(&mut self, rows: &Rows, content: Content) -> Result<()> {
        let is_pooled = pooling::needs_pooling(rows, self.shape.0);
        self.id_buffer.resize(if is_pooled { rows.ids.len() * self.shape.1 } else { 0 }, 0.0);
        self.network.set_rows(rows.len())?;
        let mut sources: Vec<_> = self.network.sources_mut()?.collect();
        let [labels, wide, field_embeddings, weights @ ..] = &mut sources[..] else {
            unreachable!("`start_network` declares the labels, the wide input and the embeddings first")
        };
        labels.copy_from_slice(&rows.labels);
        let embedding_pull =
            self.embeddings.rows(&rows.ids, if is_pooled { &mut self.id_buffer } else { field_embeddings });
        let mut pulls = vec![self.wide.bags(&rows.ids, to_bags(rows), wide), embedding_pull.content(content)];
        let parameters = self.parameters.iter().zip(weights);
        pulls.extend(parameters.map(|(Parameter { table, ids, .. }, output)| table.rows(ids, output)));
        self.job.pull(&mut pulls)?;
        drop(pulls);
        if is_pooled {
            pooling::pool_embeddings(rows, self.shape, &self.id_buffer, field_embeddings);
        }
        Ok(())
    }

    fn copy_scores(&self, scores: &mut Vec<f32>) -> Result<()> {
        self.network.values(SCORE)?.clone_into(scores);
        Ok(())
    }
}

impl Model for DeepModel<'_> {
    fn train_batch(&mut self, rows: &Rows, scores: &mut Vec<f32>) -> Result<()> {
        self.fill_sources(rows, Content::Weights)?;
        self.network.forward_backward(|Update { name, gradient, .. }| match name {
            WIDE => self.wide.push_bags(&rows.ids, to_bags(rows), gradient),
            EMBEDDINGS if pooling::needs_pooling(rows, self.shape.0) => {
                pooling::unpool_gradients(rows, self.shape, gradient, &mut self.id_buffer);
                self.embeddings.push(&rows.ids, &self.id_buffer)
            }
            EMBEDDINGS => self.embeddings.push(&rows.ids, gradient),
            _ => {
                let mut matches = self.parameters.iter().filter(|parameter| parameter.name == name);
                matches.try_for_each(|Parameter { table, ids, .. }| table.push(ids, gradient))
            }
        })?;
        self.copy_scores(scores)
    }

    fn score_batch(&mut self, rows: &Rows, scores: &mut Vec<f32>) -> Result<()> {
        self.fill_sources(rows, Content::WeightsOrZero)?;
        self.network.forward(Phase::Evaluation)?;
        self.copy_scores(scores)
    }

    fn id_weights(&self) -> &Table {
        &self.wide
    }

    fn tables(&self) -> Vec<&Table> {
        [&self.wide, &self.embeddings]
            .into_iter()
            .chain(self.parameters.iter().map(|parameter| &parameter.table))
            .collect()
    }
}
