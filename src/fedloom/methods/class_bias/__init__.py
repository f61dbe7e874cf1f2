"""A bias on each class's logit, fitted from counts that clients send. This method is ours."""

from fedloom.methods.class_bias.method import BiasSettings as BiasSettings
from fedloom.methods.class_bias.method import ClassBias as ClassBias
from fedloom.methods.class_bias.method import with_class_bias as with_class_bias
