//! Builds the network of a deep model, and declares a table for each of its parameters.

use embersync::network::{Network, NetworkBuilder};
use embersync::{Init, Optimizer, Result, Sgd, Table, TableSpec};

use super::layers::{BatchNorm, Dense, DenseHalf, Interactions, Loss, MOMENTUM, Relu, Sum};
use crate::model::interface::TableFactory;
use crate::model::settings::{DeepSettings, ModelName, ModelSettings, Weights};

// The names of the first three sources of the network, in order, and of its output.
pub(super) const LABELS: &str = "labels";
pub(super) const WIDE: &str = "wide";
pub(super) const EMBEDDINGS: &str = "embeddings";
pub(super) const SCORE: &str = "score";

/// The L2 penalty on each use of an embedding in `deepfm`.
const PAIRWISE_L2: f32 = 0.02;

/// A parameter of the network, the table that stores it, and the ids of all rows of that table.
pub(super) struct Parameter {
    pub(super) name: String,
    pub(super) table: Table,
    pub(super) ids: Vec<u64>,
}

struct GraphBuilder<'a> {
    factory: &'a TableFactory<'a>,
    optimizer: (Optimizer, f32),
    parameters: Vec<Parameter>,
}

/// Starts the network on `device_count` threads. Returns it with its parameters, in the order of its sources.
pub(super) fn start_network(
    factory: &TableFactory<'_>,
    (model, deep): (&ModelSettings, &DeepSettings),
    dim: usize,
    device_count: usize,
) -> Result<(Network, Vec<Parameter>)> {
    let optimizer = (model.optimizer.build_optimizer(1.0), model.lr);
    let mut graph = GraphBuilder { factory, optimizer, parameters: Vec::new() };
    let mut width = deep.fields * dim;
    let mut network = Network::builder(device_count).input(LABELS, 1).embedding(WIDE, 1).embedding(EMBEDDINGS, width);

    // The first layer dominates the cost, so it is split over two devices.
    let select_device = |layer_index: usize| if layer_index == 0 { 0 } else { (layer_index + 1) % device_count };
    let mut input = EMBEDDINGS.to_owned();
    for (index, &output_width) in deep.hidden.iter().enumerate() {
        let (device, name) = (select_device(index), format!("hidden{}", index + 1));
        // Batch normalization subtracts the mean, which cancels a bias.
        let dense = Dense { input_width: width, output_width, has_bias: !deep.batch_norm };
        network = match index == 0 && device_count > 1 {
            true => graph.add_split_dense(network, &name, &input, dense)?,
            false => graph.add_dense(network, (&name, device, &input), dense)?,
        };
        input.clone_from(&name);
        if deep.batch_norm {
            input = format!("{name}.norm");
            network = graph.add_batch_norm(network, (&input, device, &name), output_width)?;
        }
        let relu = format!("{name}.relu");
        network = network.layer(&relu, device, &[&input], &[], Relu);
        (input, width) = (relu, output_width);
    }

    let last_device = select_device(deep.hidden.len().saturating_sub(1));
    let output_layer = Dense { input_width: width, output_width: 1, has_bias: true };
    network = graph.add_dense(network, ("output", last_device, &input), output_layer)?;
    // The job averages gradients over its workers. Scaling by their count yields the sum over the step's rows.
    let scale = factory.job.workers() as f32;
    let mut terms = vec![WIDE, "output"];
    if model.name == ModelName::Deepfm {
        let interactions = Interactions::new(deep.fields, dim, PAIRWISE_L2 * scale);
        network = network.layer("pairs", device_count - 1, &[EMBEDDINGS], &[], interactions);
        terms.push("pairs");
    }
    network = network.layer(SCORE, last_device, &terms, &[], Sum);
    network = network.layer("loss", last_device, &[SCORE, LABELS], &[], Loss { objective: model.objective, scale });
    Ok((network.start()?, graph.parameters))
}

/// The name of a layer, the index of its device, and the name of its input.
type LayerSpec<'a> = (&'a str, usize, &'a str);

impl GraphBuilder<'_> {
    fn add_dense(
        &mut self,
        network: NetworkBuilder,
        (name, device, input): LayerSpec<'_>,
        dense: Dense,
    ) -> Result<NetworkBuilder> {
        let (network, names) = self.add_dense_parameters(network, name, dense)?;
        let parameters: Vec<&str> = names.iter().map(String::as_str).collect();
        Ok(network.layer(name, device, &[input], &parameters, dense))
    }

    /// Adds `dense` as two halves on devices 0 and 1. The results are bit-identical to those of [`Self::add_dense`].
    fn add_split_dense(
        &mut self,
        network: NetworkBuilder,
        name: &str,
        input: &str,
        dense: Dense,
    ) -> Result<NetworkBuilder> {
        let (network, names) = self.add_dense_parameters(network, name, dense)?;
        let parameters: Vec<&str> = names.iter().map(String::as_str).collect();
        let [first, second] = ["first", "second"].map(|half| format!("{name}.{half}"));
        Ok(network
            .layer(&first, 0, &[input], &parameters, DenseHalf::First(dense))
            .layer(&second, 1, &[input], &parameters, DenseHalf::Second(dense))
            .layer(name, 0, &[&first, &second], &[], Sum))
    }

    fn add_batch_norm(
        &mut self,
        network: NetworkBuilder,
        (name, device, input): LayerSpec<'_>,
        width: usize,
    ) -> Result<NetworkBuilder> {
        let (job, zero) = (self.factory.job, Init::Constant(0.0));
        let is_distributed = job.workers() > 1 && self.factory.weights == Weights::Latest;
        let layer = BatchNorm::new(width, is_distributed.then(|| job.group(name)).transpose()?);
        let [weights, running] = ["weights", "running"].map(|kind| format!("{name}.{kind}"));
        let network = self.add_parameter(network, &weights, (BatchNorm::WEIGHT_ROWS, width), zero, self.optimizer)?;
        let moving_average = (Sgd::default().into(), MOMENTUM);
        let network = self.add_parameter(network, &running, (BatchNorm::RUNNING_ROWS, width), zero, moving_average)?;
        Ok(network.layer(name, device, &[input], &[&weights, &running], layer))
    }

    /// Adds the weights and the optional bias of `dense`, and also returns their names.
    fn add_dense_parameters(
        &mut self,
        network: NetworkBuilder,
        layer_name: &str,
        Dense { input_width, output_width, has_bias }: Dense,
    ) -> Result<(NetworkBuilder, Vec<String>)> {
        let (weights, bias) = (format!("{layer_name}.weights"), format!("{layer_name}.bias"));
        let bound = (input_width as f32).sqrt().recip();
        let init = Init::Uniform { low: -bound, high: bound };
        let network = self.add_parameter(network, &weights, (input_width, output_width), init, self.optimizer)?;
        if !has_bias {
            return Ok((network, vec![weights]));
        }
        // A non-zero initial bias would dominate the initial embeddings, so each ReLU would be always or never active.
        let network = self.add_parameter(network, &bias, (1, output_width), Init::Constant(0.0), self.optimizer)?;
        Ok((network, vec![weights, bias]))
    }

    /// Adds the parameter `name` to `network`, and declares its table.
    fn add_parameter(
        &mut self,
        network: NetworkBuilder,
        name: &str,
        (row_count, width): (usize, usize),
        init: Init,
        optimizer: (Optimizer, f32),
    ) -> Result<NetworkBuilder> {
        let table = self.factory.declare_table(name, TableSpec::ranged(row_count as u64, width), init, optimizer)?;
        self.parameters.push(Parameter { name: name.into(), table, ids: (0..row_count as u64).collect() });
        Ok(network.parameter(name, row_count * width))
    }
}
