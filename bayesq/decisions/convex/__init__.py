"""Convex solvers: Clarabel for one program, and interior points for a batch of them.

ERM's fits share a sparsity pattern, and in a batch each takes a fortieth of Clarabel's time at 50
nodes and a seventh at 5,000. Clarabel solves the linear programs of cutting planes, which the
batched least-squares steps cannot.
"""
